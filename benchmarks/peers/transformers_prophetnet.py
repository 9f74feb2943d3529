"""ProphetNet from `transformers`, with oneDNN's products, AdamW fused, and `generate` with its cache."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ProphetNetConfig, ProphetNetForConditionalGeneration

from benchmarks.peers.set_ups import SetUp, use_onednn
from rayrec.models.seq2seq.config import TransformerConfig
from rayrec.models.seq2seq.tokens import END, PAD, START


class TransformersProphetNet:
    def __init__(self, shape: TransformerConfig, num_tokens: int, set_up: SetUp) -> None:
        config = ProphetNetConfig(
            vocab_size=num_tokens,
            hidden_size=shape.dim,
            encoder_ffn_dim=shape.feed_forward,
            decoder_ffn_dim=shape.feed_forward,
            num_encoder_layers=shape.encoder_layers,
            num_decoder_layers=shape.decoder_layers,
            num_encoder_attention_heads=shape.heads,
            num_decoder_attention_heads=shape.heads,
            activation_function=shape.activation,
            ngram=shape.ngram,
            max_position_embeddings=shape.max_positions,
            dropout=shape.dropout,
            attention_dropout=shape.attention_dropout,
            activation_dropout=shape.activation_dropout,
            eps=shape.label_smoothing,
            pad_token_id=PAD,
            bos_token_id=START,
            decoder_start_token_id=START,
            eos_token_id=END,
        )
        self.model, self.shape, self.set_up = ProphetNetForConditionalGeneration(config), shape, set_up
        use_onednn(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    @staticmethod
    def prepare(sources: list[list[int]], targets: list[list[int]] | None = None) -> dict[str, torch.Tensor]:
        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

        batch = {"input_ids": padded(sources, PAD), "attention_mask": (padded(sources, PAD) != PAD).long()}
        return batch | ({"labels": padded(targets, -100)} if targets else {})

    def step(self, batch: dict[str, torch.Tensor]) -> None:
        with self.set_up.autocast():
            loss = self.model.train()(**batch, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def write(self, batch: dict[str, torch.Tensor], length: int) -> torch.Tensor:
        with torch.inference_mode(), self.set_up.autocast():
            return self.model.eval().generate(**batch, num_beams=self.shape.beam_width, max_new_tokens=length)[:, 1:]
