"""Chat for every protocol: renders a conversation to a prompt, and parses the model's turn."""
