"""Sentiment analysis: a text in, a label and its probability out.

From this folder, with Redis running:

    jitney worker text_classifier:Sentiment    # serves the queue "sentiment"
    python text_classifier.py                  # submits two texts
"""

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment:
    def __init__(self, device: str) -> None:
        # Imported here, so that the producer below runs without torch.
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL)
        self.model.to(device).requires_grad_(False)

    def __call__(self, texts: list[str]) -> list[dict[str, str | float] | ValueError]:
        limit = self.tokenizer.model_max_length
        counts = [len(ids) for ids in self.tokenizer(texts, verbose=False).input_ids]
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        scores, classes = self.model(**batch.to(self.device)).logits.softmax(dim=1).max(dim=1)
        # The label of a text's start may not be that of the text. An exception fails it alone.
        return [
            {"label": self.model.config.id2label[index], "score": score}
            if count <= limit
            else ValueError(f"the text has {count} tokens, and the limit is {limit}; shorten it")
            for count, index, score in zip(counts, classes.tolist(), scores.tolist(), strict=True)
        ]


if __name__ == "__main__":
    from jitney import Queue

    texts = ["The ride was quick and the driver was lovely.", "We waited an hour in the rain."]
    with Queue("sentiment") as queue:
        for text, task in zip(texts, queue.submit_many(texts), strict=True):
            output = task.result(timeout=60)
            print(f"{output['label']} {output['score']:.3f} {text}")
