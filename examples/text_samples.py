"""Writes samples for MiniLM to a folder, from paragraphs of Python's own manual."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
tokenizer.no_padding()
paragraphs = [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 400]
folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
for number, tokens in enumerate(tokenizer.encode_batch(paragraphs[:96:3])):
    np.savez(
        folder / f"{number}.npz",
        input_ids=[tokens.ids],
        attention_mask=[tokens.attention_mask],
        token_type_ids=[tokens.type_ids],
    )
