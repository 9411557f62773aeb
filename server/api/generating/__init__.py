"""What the routes that generate text share: chat, completions and Responses."""
