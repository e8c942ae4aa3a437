version: 1
dataset: cifar10
data: digits.npz
layout: null
pixel_range: null
image_size: null
test_fraction: 0.2
train_images: null
label_fraction: 1.0
augment: none
generated: null
pseudo_labels:
  source: simclr
  counts:
  - 2
  - 10
  - 50
  - 100
  - 500
model: wrn-10-1
pretrained: false
normalise: true
init: null
method: pgd
norm: Linf
eps: 0.05
bounds: null
attack:
  steps: 1
  step_size: null
  step_fraction: null
  start: uniform
  mode: eval
  allow_short: false
epochs: 2
batch_size: 10
seed: 0
optimizer:
  name: sgd
  lr: 0.03
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0005
  decay_norms: true
schedule:
  kind: steps
  milestones:
  - 0.5
  - 0.75
  warmup: 0.0
  warmup_from: 0.02
  floor: 0.0
  per_step: false
select: held-out
validate_every: 1
accelerate: false
compile: null
ams:
  weight: 0.5
  interval: null
  stages: 10.0
  reweight: true
  temperature: 1.0
  max_teachers: null
  averaged: false
  offload: false
pgd: {}
