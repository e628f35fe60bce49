"""A pretrained language model, and text in its tokens."""

import torch
import transformers
from corpus import Corpus, standard_library
from torch import nn

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class LanguageModel(nn.Module):
    """Maps tokens to the loss, as `GPT` does. Dropout is off, so that paired runs differ only in their rounding."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


def tokenized_corpus(name: str, **sizes: int) -> Corpus:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(standard_library()[:1_500_000])["input_ids"]
    return Corpus(torch.tensor(tokens), **sizes)
