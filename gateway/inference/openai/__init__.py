"""OpenAI's requests and answers, and how they map to the handlers' inputs and outputs."""
