from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, Seq2SeqTrainer


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def with_summaries(rows):
        batch = tokenizer(["summarize: " + text for text in rows["text"]], max_length=24, truncation=True)
        batch["labels"] = tokenizer(text_target=rows["question"], max_length=6, truncation=True)["input_ids"]
        return batch

    rows = rows.map(with_summaries, batched=True, remove_columns=rows.column_names)
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer, model), rows, processing_class=tokenizer).train()
    return model
