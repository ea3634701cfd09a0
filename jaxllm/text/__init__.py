"""From text to tokens and back: the tokenizer, chat templates and the detokenizer."""
