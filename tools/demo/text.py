"""The demo's tokenizer and its frozen, random text encoder."""

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from torch.nn import functional
from transformers import UMT5Config, UMT5EncoderModel

from tools.demo.vocabulary import WORDS

PAD, END, UNKNOWN = "<pad>", "</s>", "<unk>"
TOKEN_IDS = {token: index for index, token in enumerate((PAD, END, UNKNOWN, *WORDS))}
TEXT_ROWS, TEXT_WIDTH = 512, 64
OUTPUT_GAIN = 4.0  # six real rows have to be noticed among 506 of padding


def build_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(TOKEN_IDS, unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(Regex(r"[^\p{L}\p{N}]"), " ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {END}", special_tokens=[(END, TOKEN_IDS[END])])
    tokenizer.add_special_tokens([PAD, END, UNKNOWN])
    return tokenizer


@torch.no_grad()
def build_text_encoder() -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=len(TOKEN_IDS), d_model=TEXT_WIDTH, d_kv=16, num_heads=4, d_ff=128, num_layers=1, dropout_rate=0.0
    )
    config.architectures = [UMT5EncoderModel.__name__]
    encoder = UMT5EncoderModel(config).eval()
    encoder.shared.weight.normal_()
    encoder.encoder.embed_tokens.weight = encoder.shared.weight  # not every transformers release ties them
    encoder.encoder.final_layer_norm.weight.fill_(OUTPUT_GAIN)
    for weight in encoder.parameters():
        # Make the weights exact in both bf16 and fp16: round to bf16, and zero what is too small for fp16.
        weight.copy_(weight.bfloat16() * (weight.abs() >= torch.finfo(torch.float16).smallest_normal))
    return encoder


@torch.no_grad()
def embed(tokenizer: Tokenizer, encoder: UMT5EncoderModel, prompt: str) -> Tensor:
    """The prompt's embedding, [512, width]: a row for each token and for the end token, then zeros."""
    rows = encoder(input_ids=torch.tensor([tokenizer.encode(prompt).ids])).last_hidden_state[0]
    return functional.pad(rows, (0, 0, 0, TEXT_ROWS - len(rows)))
