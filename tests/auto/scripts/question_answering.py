from transformers import AutoModelForQuestionAnswering, AutoTokenizer, Trainer, default_data_collator


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def windows(rows):
        """The answer is the last word of the text."""
        batch = tokenizer(
            rows["question"],
            rows["text"],
            truncation="only_second",
            max_length=20,
            stride=3,
            padding="max_length",
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        sources, offsets = batch.pop("overflow_to_sample_mapping"), batch.pop("offset_mapping")
        batch["start_positions"], batch["end_positions"] = [], []
        for row, source in enumerate(sources):
            text = rows["text"][source]
            first = batch.char_to_token(row, text.rfind(" ") + 1, sequence_index=1)
            last = max(column for column, part in enumerate(batch.sequence_ids(row)) if part == 1)
            is_inside = first is not None and offsets[row][last][1] == len(text)
            batch["start_positions"].append(first if is_inside else 0)
            batch["end_positions"].append(last if is_inside else 0)
        return batch

    rows = rows.map(windows, batched=True, remove_columns=rows.column_names)
    model = AutoModelForQuestionAnswering.from_pretrained(name)
    Trainer(model, args, default_data_collator, rows, processing_class=tokenizer).train()
    return model
