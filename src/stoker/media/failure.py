"""What is wrong with one image."""


class BadImage(Exception):
    """Its text follows the image's place in the request: "messages[0].content[1] is empty."."""
