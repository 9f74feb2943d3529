# A small n-gram Transformer for English to German. Set data.train=multi30k/train and data.valid=multi30k/valid.
# Chosen on the validation set.
task: seq2seq
features:
  source: en
  target: de
  vocabulary: {kind: sentencepiece, size: 5000}
  bleu_tokenizer: none  # Multi30k is tokenised already
model:
  dim: 128
  encoder_layers: 4
  decoder_layers: 2
  heads: 4
  feed_forward: 256
  ngram: 2
  norm: before
  attention_dropout: 0
  max_decode_length: 64
optimizer: {name: adam, lr: 0.007, betas: [0.9, 0.98]}
schedule: {warmup_steps: 300, decay_epochs: 8, power: 1}  # change it together with train.epochs
train: {batch_size: 96, epochs: 8, clip_norm: 1}
