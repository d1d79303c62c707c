from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification, Trainer


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def with_tags(rows):
        sentences = [text.split() for text in rows["text"]]
        batch = tokenizer(sentences, is_split_into_words=True, truncation=True, max_length=16)
        batch["labels"] = [
            [-100 if word is None else int(words[word].istitle()) for word in batch.word_ids(row)]
            for row, words in enumerate(sentences)
        ]
        return batch

    rows = rows.map(with_tags, batched=True, remove_columns=rows.column_names)
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=2)
    Trainer(model, args, DataCollatorForTokenClassification(tokenizer), rows, processing_class=tokenizer).train()
    return model
