"""The routes on which an encoder turns each input into one vector: embeddings and rerank."""
