"""Write the tiny sentence encoder, and the vectors that `transformers` computes with it.

pip install -r models/requirements.txt
python models/make_tiny_encoder.py
"""

import string

import torch
import transformers
from make_references import HERE, write_json
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

FOLDER = HERE / "tiny/bert"
POSITIONS = 64
TEXTS = ["Please retry, naïvely! 🦀", "", "stop " * 100]


def tokenizer() -> Tokenizer:
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "stop", "retry", *letters, *(f"##{letter}" for letter in letters)]
    built = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    built.normalizer, built.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    built.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    built.enable_truncation(POSITIONS)
    # The file of all-MiniLM-L6-v2 pads too, and padding must not enter the mean.
    built.enable_padding(length=POSITIONS)
    return built


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    words = tokenizer()
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.BertConfig(
        vocab_size=words.get_vocab_size(), max_position_embeddings=POSITIONS, initializer_range=0.2, **sizes
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    for parameter in model.parameters():
        # Gains start at one and biases at zero, where dropping them would not show.
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(FOLDER)
    words.save(str(FOLDER / "tokenizer.json"), pretty=False)

    def vector(text: str) -> list[float]:
        encoding = words.encode(text)
        ids, mask = torch.tensor([encoding.ids]), torch.tensor([encoding.attention_mask])
        total = (model(ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1)
        return [round(number, 6) for number in torch.nn.functional.normalize(total)[0].tolist()]

    write_json(FOLDER / "expected.json", {text: vector(text) for text in TEXTS})


if __name__ == "__main__":
    main()
