"""OpenAI's Chat Completions and Embeddings APIs, served by an Instance to the SDK in process."""
