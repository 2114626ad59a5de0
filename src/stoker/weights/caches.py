from stoker.weights.blueprint import LayerCache as LayerCache
