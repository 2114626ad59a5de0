from stoker.media.prompt import ImageUrl as ImageUrl
from stoker.media.prompt import take_images as take_images
