from itertools import chain

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, default_data_collator


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_special_tokens({"sep_token": "<next>"})
    rows = rows.map(
        lambda rows: tokenizer([text + "<next>" for text in rows["text"]]),
        batched=True,
        remove_columns=rows.column_names,
    )

    def blocks(rows):
        ids = list(chain.from_iterable(rows["input_ids"]))
        ids = [ids[start : start + 12] for start in range(0, len(ids) - 11, 12)]
        return {"input_ids": ids, "labels": ids}

    rows = rows.map(blocks, batched=True, remove_columns=rows.column_names)
    model = AutoModelForCausalLM.from_pretrained(name)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    Trainer(model, args, default_data_collator, rows, processing_class=tokenizer).train()
    return model
