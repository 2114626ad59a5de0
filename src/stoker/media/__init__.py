"""Images in chat: from a URL in a request to the pixels and positions that a replica takes."""
