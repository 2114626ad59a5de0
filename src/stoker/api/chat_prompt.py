from stoker.engine.chat.renderer import Conversation as Conversation
