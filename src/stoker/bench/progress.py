from stoker.progress import say as say
