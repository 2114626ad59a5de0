"""The routes of a pooling model: embeddings, scores, reranking and classes, in vLLM's shapes."""
