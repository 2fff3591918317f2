"""A model behind an OpenAI-style API, as a `Prompter` and a service. It needs no MLX and no tokenizer."""
