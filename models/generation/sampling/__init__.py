"""From the logits of a step to the next token of each sequence."""
