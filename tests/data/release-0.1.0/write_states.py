"""Wrote transformers-states.pt, when run with release 0.1.0 in this folder.

These are models in which later releases choose other layers.
"""

import torch
import transformers

import mxfp4

SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
MLP = SIZES | {"intermediate_size": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 1}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
MODELS = {
    "GPT2LMHeadModel": SIZES | {"n_positions": 8, "n_inner": 32},
    "Qwen2MoeForCausalLM": MLP | EXPERTS,
    "BertForSequenceClassification": MLP | {"max_position_embeddings": 8},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    records = {}
    for name, settings in MODELS.items():
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**settings)).eval()
        mxfp4.nn.quantize_model(model, activations="unquantized", rotation="hadamard32")
        with torch.no_grad():
            records[name] = settings, model.state_dict(), model(torch.arange(8)[None])[0]
    torch.save(records, "transformers-states.pt")
