"""JSON schemas: how they are read, and how they become grammar rules.

llguidance takes a strict schema whole (strict.py). Any other is written out rule by rule (loose.py).
"""
