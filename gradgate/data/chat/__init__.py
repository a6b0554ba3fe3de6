"""Chat templates: from a conversation to its text, and the replies within that."""
