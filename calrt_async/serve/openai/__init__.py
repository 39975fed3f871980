"""OpenAI's API, under /v1, for generators and embedders."""
