# A recipe's name lists pieces: DATA-METHOD, then any additions. They are merged from left to right, over the defaults
# of `Config`, which are the AMS paper's. Under `with`, a piece adjusts itself to others in the same name.
# Times are fractions of the run, so `--set epochs=N` scales them all.
# A piece that names its optimiser keeps it, whatever the model. See `defaults.py` for the others.

data:
  cifar10: {dataset: cifar10}
  cifar100: {dataset: cifar100}
  svhn: {dataset: svhn, augment: none, optimizer: {lr: 0.01}}
  tinyimagenet: {dataset: tinyimagenet, optimizer: {lr: 0.2}, schedule: {kind: cosine}}
  mnist: {dataset: mnist, augment: none}
  stl10: {dataset: stl10, image_size: 32}
  images: {dataset: null}  # your own, through --data
  tabular: {dataset: null, layout: signals, augment: none, model: mlp}  # your own feature vectors or signals, from an .npz
  digits:  # scikit-learn's 8×8 digits, for the demo
    {dataset: digits, model: small, augment: none, eps: 0.1, epochs: 20, batch_size: 64, optimizer: {lr: 0.05}}

methods:
  standard: {method: standard}  # no attack: the undefended baseline
  pgd: {method: pgd}
  trades: {method: trades, attack: {start: gaussian}}
  mart: {method: mart, attack: {start: gaussian}}

  nfgsm: &one-step  # de Jorge et al., 2022, with the settings of a published benchmark of one-step training
    method: pgd
    epochs: 100
    attack: {steps: 1, start: clean, noise: 2, mode: batch}
    optimizer: {nesterov: false}
    schedule: {kind: onecycle, warmup: 0.3}
    smoothing: {amount: 0.4, over: all}
    averaging: {window: 0.05, warmup: 0}
  liet:
    <<: *one-step
    method: liet
    attack: {steps: 1, start: clean, mode: batch}
    smoothing: null  # it has its own
    with:
      cifar100: {liet: {weight: 200, smoothing: 0.8}}
  trades2:  # two steps and a growing radius, after Addepalli et al., 2022
    method: trades
    epochs: 110
    attack: {steps: 2, step_fraction: 1, start: gaussian}
    optimizer: {lr: 0.2}
    schedule: {kind: cosine}
    ramp: {}
    awp: {gamma: 0.005}
    averaging: {window: 0.05}

  sprint:  # the most robustness that two CPU cores reach in minutes
    method: pgd
    model: sprinter
    epochs: 9
    batch_size: 256
    augment: shift-flip
    attack: {steps: 1, start: clean, noise: 1, mode: batch}
    optimizer: {name: muon, lr: 0.12, momentum: 0.7, other_rate: 0.08, weight_decay: 0}
    schedule: {kind: linear, warmup: 0.05, per_step: true}
    gce: {}
    validate_every: 5
    with:
      mnist: {augment: none}
      svhn: {augment: none}
      digits: {augment: none}
      tabular: {augment: none, model: mlp}

  generated:  # Wang et al., 2023
    method: trades
    trades: {beta: 5}
    model: wrn-28-10-swish
    epochs: 400
    batch_size: 512
    attack: {mode: batch}
    optimizer: {lr: 0.2, decay_norms: false}
    schedule: {kind: onecycle, warmup: 0.025}
    generated: {fraction: 0.7}
    smoothing: {amount: 0.1, over: all}
    averaging: {}
    priming: {}
    with:
      cifar10: {model: wrn-34-10-swish}

  sehwag:  # Sehwag et al., 2022
    method: pgd
    model: wrn-34-10
    epochs: 100
    batch_size: 256
    attack: {mode: train}
    optimizer: {lr: 0.1, nesterov: false}
    schedule: {kind: cosine, floor: 0.01, per_step: true}
    generated: {fraction: 0.5, full_pass: true}
    with:
      cifar10: {generated: {augment: false}}

  best:  # for the most robustness in a ResNet-18; its accuracy is not measured
    method: trades
    model: preactresnet18-swish
    attack: {start: gaussian}
    augment: strong
    optimizer: {lr: 0.2, decay_norms: false}
    schedule: {kind: onecycle, warmup: 0.025}
    awp: {gamma: 0.005, start: 0.05}
    averaging: {decay: 0.999}
    ams: {averaged: true, max_teachers: 3}

  quick:  # for minutes on a GPU; its accuracy is not measured
    method: trades
    model: preactresnet18-swish
    epochs: 40
    batch_size: 256
    attack: {steps: 5, step_fraction: 3/8}
    optimizer: {lr: 0.3, decay_norms: false}
    schedule: {kind: onecycle, warmup: 0.2, per_step: true}
    averaging: {}
    validate_every: 5

  simclr: &pretraining
    method: simclr
    model: resnet18
    normalise: false
    augment: none  # the objective makes its own views
    epochs: 1000
    batch_size: 512
    optimizer: {lr: 0.5, nesterov: false, weight_decay: 1.0e-4}
    schedule: {kind: cosine, warmup: 0.01, floor: 0.001}
  advcl:
    <<: *pretraining
    method: advcl
    attack: {steps: 5}

  advcl-alf: &finetuning
    method: linear
    model: null  # that of `init`
    epochs: 25
    batch_size: 512
    optimizer: {name: sgd, lr: 0.1, nesterov: false, weight_decay: 2.0e-4}
    schedule: {kind: steps, milestones: [0.6, 0.8]}
  advcl-slf:
    <<: *finetuning
    attack: {steps: 0, start: clean}
  advcl-aff:
    <<: *finetuning
    method: trades
    batch_size: 128
    attack: {start: gaussian}

additions:
  ams:
    ams: {}
    with:
      advcl-alf: {ams: {stages: 5}}
      advcl-aff: {ams: {stages: 5}}
  awp:
    awp: {gamma: 0.01}
    with:
      svhn: {awp: {start: 0.025}}
      trades: {awp: {gamma: 0.005, start: 0.05}}
  s2o:
    s2o: {weight: 0.3}
    with:
      pgd: {s2o: {weight: 0.1}}
      cifar100: {with: {awp: {s2o: {diagonal: 0.02}}}}
  ema: {averaging: {}}
  ls: {smoothing: {}}
  er: {er: {}}
  der: {der: {}}
  gcr: {gcr: {}}
  dgc: {dgc: {}}
  ewc: {ewc: {}}
  lwf: {lwf: {}}
  sat: {sat: {}}
  te: {te: {}}
  l2: {norm: L2, eps: 128/255}
  resnet18: {model: resnet18, normalise: false}
  wrn28: {model: wrn-28-10}
  wrn34: {model: wrn-34-10}
  vgg16: {model: vgg16}
  vit:  # Mo et al., 2022, who start from ImageNet weights
    model: vit
    pretrained: true
    epochs: 40
    batch_size: 64
    optimizer: {name: sgd, lr: 0.1, weight_decay: 1.0e-4}
    schedule: {milestones: [0.9, 0.95]}
    clipping: {}

# What `ams recipes` lists: each line's alternatives multiply out. Any other combination of pieces works too.
catalogue:
  - [[cifar10, cifar100, svhn, tinyimagenet], [pgd, trades], ["", ams], ["", l2]]
  - [[cifar10], [mart, pgd-awp, pgd-s2o, trades-awp, trades-s2o, trades-awp-s2o, pgd-ema, trades-ema], ["", ams]]
  - [[cifar10], [trades, trades-awp, trades-s2o, trades-ema, mart], ["", ams], [wrn34]]
  - [[cifar100], [trades, trades-ema], ["", ams], [wrn34]]
  - [[cifar10], [trades], ["", ams], [vgg16, vit]]
  - [[cifar10, svhn, tinyimagenet], [generated], ["", ams]]
  - [[cifar10, cifar100], [sehwag], ["", ams]]
  - [[cifar10], [pgd, trades], [er, der, gcr, dgc, ewc, lwf, sat, te, ls]]
  - [[cifar10], [best, quick]]
  - [[cifar10, cifar100], [nfgsm, liet, trades2], ["", ams]]
  - [[cifar10, cifar100, images], [sprint], ["", ams]]
  - [[cifar10, images, tabular], [standard]]
  - [[mnist, stl10, images, tabular, digits], [pgd], ["", ams]]
  - [[cifar10, cifar100, svhn, tinyimagenet, images], [simclr, advcl, advcl-ams]]
  - [[cifar10, cifar100, svhn, tinyimagenet, stl10, images], [advcl-slf, advcl-alf, advcl-alf-ams, advcl-aff, advcl-aff-ams]]
