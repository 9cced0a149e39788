"""OpenAI's and SGLang's HTTP routes."""
