from stoker.engine.chat.turn import Turn as Turn
