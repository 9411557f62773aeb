"""Replicas on Ray Serve. Nothing else imports ray."""
