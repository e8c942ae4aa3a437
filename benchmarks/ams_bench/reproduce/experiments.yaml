# What `ams reproduce` runs, and the figures that the papers print, in the order of `columns`.
# A row without a recipe is one that the paper only quotes. Printed slips are kept as printed.

# "Exploring the Forgetting in Adversarial Training: A Novel Method for Enhancing Robustness"

table1:
  title: "Forgetting in adversarial training (the paper names no base method; PGD-AT is assumed)"
  columns: [stage1, stage2, stage3, stage4, stage5, faa, ff_tabulated, ff]
  set: [forgetting.stages=5]
  rows:
    - {label: "CIFAR-10 Linf", recipe: cifar10-pgd, paper: [88.36, 91.43, 89.21, 90.65, 90.21, 89.97, 10.03]}
    - {label: "CIFAR-10 L2", recipe: cifar10-pgd-l2, paper: [89.34, 90.67, 90.56, 91.84, 90.63, 90.61, 9.39]}
    - {label: "CIFAR-100 Linf", recipe: cifar100-pgd, paper: [77.74, 87.87, 88.33, 89.25, 89.35, 86.51, 13.49]}
    - {label: "CIFAR-100 L2", recipe: cifar100-pgd-l2, paper: [78.89, 89.34, 88.21, 88.50, 90.17, 87.02, 12.98]}
    - {label: "SVHN Linf", recipe: svhn-pgd, paper: [88.61, 92.52, 92.45, 92.91, 90.18, 91.33, 8.67]}
    - {label: "SVHN L2", recipe: svhn-pgd-l2, paper: [86.72, 92.66, 90.57, 90.47, 91.81, 90.45, 9.55]}
    - {label: "TinyImageNet Linf", recipe: tinyimagenet-pgd, paper: [58.98, 81.53, 80.70, 81.05, 75.83, 75.62, 24.38]}
    - {label: "TinyImageNet L2", recipe: tinyimagenet-pgd-l2, paper: [65.18, 81.85, 79.70, 82.37, 82.73, 78.37, 22.63]}

table2:
  title: "WideResNets against the state of the art"
  columns: [best.clean, best.pgd20, best.cw20, best.autoattack]
  set: [select=test]
  rows:
    - {label: "CIFAR-10 AVMixup", paper: [92.56, 59.75, 54.34, 39.70]}
    - {label: "CIFAR-10 Gowal 2020, WRN-70-16", paper: [85.29, null, null, 57.20]}
    - {label: "CIFAR-10 MART", paper: [83.51, 58.31, 54.33, 51.10]}
    - {label: "CIFAR-10 ES, WRN-34-20", paper: [85.34, null, null, 53.42]}
    - {label: "CIFAR-10 FAB (Zhang 2020)", paper: [84.52, null, null, 53.51]}
    - {label: "CIFAR-10 LS, WRN-34-20", paper: [86.43, null, null, 54.39]}
    - {label: "CIFAR-10 S2O, WRN-34-20", paper: [86.01, 61.12, 57.93, 55.90]}
    - {label: "CIFAR-10 RAT", paper: [85.98, 58.47, 56.13, 54.20]}
    - {label: "CIFAR-10 S2O", recipe: cifar10-trades-s2o-wrn34, paper: [85.58, 59.43, 55.66, 53.93]}
    - {label: "CIFAR-10 S2O+AMS", recipe: cifar10-trades-s2o-ams-wrn34, paper: [85.83, 61.29, 57.78, 55.92]}
    - {label: "CIFAR-10 Wang 1M", recipe: cifar10-generated, paper: [91.18, 68.11, 65.20, 63.31]}
    - {label: "CIFAR-10 Wang 1M+AMS", recipe: cifar10-generated-ams, paper: [90.79, 69.32, 66.03, 64.97]}
    - {label: "CIFAR-10 TRADES", recipe: cifar10-trades-wrn34, paper: [84.65, 56.68, 54.49, 53.00]}
    - {label: "CIFAR-10 TRADES+EMA", recipe: cifar10-trades-ema-wrn34, paper: [84.78, 57.23, 55.12, 53.76]}
    - {label: "CIFAR-10 TRADES+AMS", recipe: cifar10-trades-ams-wrn34, paper: [85.37, 58.76, 56.43, 54.31]}
    - {label: "CIFAR-10 TRADES+AWP", recipe: cifar10-trades-awp-wrn34, paper: [84.99, 59.67, 57.41, 56.17]}
    - {label: "CIFAR-10 TRADES+AWP+AMS", recipe: cifar10-trades-awp-ams-wrn34, paper: [85.21, 61.45, 58.56, 57.36]}
    - {label: "CIFAR-100 Gowal 2020, WRN-70-16", paper: [60.86, null, null, 30.03]}
    - {label: "CIFAR-100 Rebuffi 1M", paper: [62.41, null, null, 32.06]}
    - {label: "CIFAR-100 LBGAT", paper: [60.43, 35.50, 31.50, 29.34]}
    - {label: "CIFAR-100 RAT", paper: [62.93, 33.36, 29.61, 27.90]}
    - {label: "CIFAR-100 TRADES", recipe: cifar100-trades-wrn34, paper: [60.22, 32.11, 28.93, 26.90]}
    - {label: "CIFAR-100 TRADES+EMA", recipe: cifar100-trades-ema-wrn34, paper: [61.43, 32.76, 29.41, 27.19]}
    - {label: "CIFAR-100 TRADES+AMS", recipe: cifar100-trades-ams-wrn34, paper: [62.56, 33.81, 30.47, 28.25]}
    - {label: "CIFAR-100 Sehwag 1M", recipe: cifar100-sehwag, paper: [65.76, 36.33, 32.97, 31.20]}
    - {label: "CIFAR-100 Sehwag 1M+AMS", recipe: cifar100-sehwag-ams, paper: [65.55, 36.42, 33.56, 31.46]}
    - {label: "SVHN Gowal 2021", paper: [92.87, null, null, 56.83]}
    - {label: "SVHN Gowal 2021 1M", paper: [94.15, null, null, 60.90]}
    - {label: "SVHN Rebuffi 1M", paper: [94.39, null, null, 61.09]}
    - {label: "SVHN Wang 1M", recipe: svhn-generated, paper: [95.08, 65.38, 62.98, 61.73]}
    - {label: "SVHN Wang 1M+AMS", recipe: svhn-generated-ams, paper: [95.26, 66.67, 64.21, 63.15]}
    - {label: "TinyImageNet Gowal 2021", paper: [51.56, null, null, 21.56]}
    - {label: "TinyImageNet Gowal 2021 1M", paper: [60.95, null, null, 26.66]}
    - {label: "TinyImageNet Wang 1M", recipe: tinyimagenet-generated, paper: [64.83, 32.21, 31.65, 30.76]}
    - {label: "TinyImageNet Wang 1M+AMS", recipe: tinyimagenet-generated-ams, paper: [64.20, 33.46, 32.54, 31.52]}

table3:
  title: "Robust overfitting, PreActResNet-18"
  columns: &best-and-final [best.clean, final.clean, best.pgd20, final.pgd20, best.cw20, final.cw20, best.autoattack, final.autoattack]
  set: [select=test]
  rows:
    - {label: "CIFAR-10 PGD-10", recipe: cifar10-pgd, paper: [85.29, 85.74, 52.31, 45.08, 51.67, 44.36, 47.70, 41.79]}
    - {label: "CIFAR-10 PGD-10+AMS", recipe: cifar10-pgd-ams, paper: [85.45, 85.79, 55.83, 55.17, 53.17, 52.74, 51.63, 51.21]}
    - {label: "CIFAR-10 TRADES", recipe: cifar10-trades, paper: [83.25, 84.36, 53.29, 50.01, 49.98, 48.03, 49.11, 46.37]}
    - {label: "CIFAR-10 TRADES+AMS", recipe: cifar10-trades-ams, paper: [84.86, 85.27, 55.59, 55.01, 53.31, 52.86, 51.22, 50.57]}
    - {label: "CIFAR-100 PGD-10", recipe: cifar100-pgd, paper: [58.12, 59.34, 30.97, 22.65, 29.24, 23.01, 26.04, 21.17]}
    - {label: "CIFAR-100 PGD-10+AMS", recipe: cifar100-pgd-ams, paper: [58.87, 59.25, 33.16, 32.78, 30.03, 29.37, 28.31, 27.43]}
    - {label: "CIFAR-100 TRADES", recipe: cifar100-trades, paper: [58.26, 59.83, 31.07, 28.84, 27.85, 26.02, 25.93, 24.36]}
    - {label: "CIFAR-100 TRADES+AMS", recipe: cifar100-trades-ams, paper: [60.03, 60.67, 33.21, 32.84, 29.47, 28.96, 28.05, 27.31]}
    - {label: "SVHN PGD-10", recipe: svhn-pgd, paper: [89.12, 90.67, 54.87, 47.23, 48.15, 43.21, 46.78, 40.31]}
    - {label: "SVHN PGD-10+AMS", recipe: svhn-pgd-ams, paper: [90.77, 91.23, 60.86, 60.03, 56.21, 55.52, 53.02, 52.57]}
    - {label: "SVHN TRADES", recipe: svhn-trades, paper: [91.02, 91.56, 60.23, 58.31, 53.33, 50.11, 41.56, 39.07]}
    - {label: "SVHN TRADES+AMS", recipe: svhn-trades-ams, paper: [90.67, 90.82, 60.45, 59.84, 56.07, 55.67, 52.64, 51.77]}

table4:
  title: "The grid of λ and m (its λ = 0.5, m = 20 cell is TRADES+AMS)"
  columns: [best.clean, best.pgd20, best.cw20, best.autoattack]
  set: [select=test]
  rows:
    - {label: "m=10 λ=0.05", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=0.05], paper: [83.45, 55.32, 52.30, 50.31]}
    - {label: "m=10 λ=0.1", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=0.1], paper: [83.76, 55.21, 52.77, 51.06]}
    - {label: "m=10 λ=0.2", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=0.2], paper: [84.25, 55.36, 52.64, 51.03]}
    - {label: "m=10 λ=0.3", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=0.3], paper: [83.91, 55.38, 52.76, 50.96]}
    - {label: "m=10 λ=0.5", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=0.5], paper: [83.78, 55.67, 53.43, 51.32]}
    - {label: "m=10 λ=1.0", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=1.0], paper: [83.63, 55.41, 53.31, 49.82]}
    - {label: "m=10 λ=2.0", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=2.0], paper: [83.34, 55.21, 53.14, 49.79]}
    - {label: "m=10 λ=3.0", recipe: cifar10-trades-ams, set: [ams.stages=20, ams.weight=3.0], paper: [83.20, 55.01, 52.99, 49.63]}
    - {label: "m=20 λ=0.05", recipe: cifar10-trades-ams, set: [ams.weight=0.05], paper: [83.98, 55.13, 52.23, 50.30]}
    - {label: "m=20 λ=0.1", recipe: cifar10-trades-ams, set: [ams.weight=0.1], paper: [84.12, 55.20, 52.70, 51.03]}
    - {label: "m=20 λ=0.2", recipe: cifar10-trades-ams, set: [ams.weight=0.2], paper: [84.50, 55.28, 52.53, 50.87]}
    - {label: "m=20 λ=0.3", recipe: cifar10-trades-ams, set: [ams.weight=0.3], paper: [84.93, 55.41, 52.78, 50.95]}
    - {label: "m=20 λ=0.5", recipe: cifar10-trades-ams, set: [ams.weight=0.5], paper: [84.86, 55.59, 53.31, 51.22]}
    - {label: "m=20 λ=1.0", recipe: cifar10-trades-ams, set: [ams.weight=1.0], paper: [84.45, 55.06, 53.24, 49.78]}
    - {label: "m=20 λ=2.0", recipe: cifar10-trades-ams, set: [ams.weight=2.0], paper: [84.67, 55.11, 53.08, 50.17]}
    - {label: "m=20 λ=3.0", recipe: cifar10-trades-ams, set: [ams.weight=3.0], paper: [84.21, 54.78, 52.89, 49.94]}
    - {label: "m=30 λ=0.05", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=0.05], paper: [84.03, 55.01, 52.15, 50.27]}
    - {label: "m=30 λ=0.1", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=0.1], paper: [84.15, 55.18, 52.63, 50.89]}
    - {label: "m=30 λ=0.2", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=0.2], paper: [84.58, 55.19, 52.66, 50.95]}
    - {label: "m=30 λ=0.3", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=0.3], paper: [85.01, 55.28, 52.50, 50.63]}
    - {label: "m=30 λ=0.5", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=0.5], paper: [84.91, 55.36, 53.01, 50.97]}
    - {label: "m=30 λ=1.0", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=1.0], paper: [84.20, 54.82, 52.91, 49.33]}
    - {label: "m=30 λ=2.0", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=2.0], paper: [84.36, 54.93, 52.87, 49.36]}
    - {label: "m=30 λ=3.0", recipe: cifar10-trades-ams, set: [ams.stages=6.667, ams.weight=3.0], paper: [84.30, 54.47, 52.35, 49.06]}
    - {label: "m=50 λ=0.05", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=0.05], paper: [83.21, 54.88, 52.07, 50.16]}
    - {label: "m=50 λ=0.1", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=0.1], paper: [84.13, 55.08, 52.53, 50.67]}
    - {label: "m=50 λ=0.2", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=0.2], paper: [84.38, 54.96, 52.34, 50.59]}
    - {label: "m=50 λ=0.3", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=0.3], paper: [84.97, 55.04, 52.58, 50.49]}
    - {label: "m=50 λ=0.5", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=0.5], paper: [85.12, 55.34, 53.16, 51.04]}
    - {label: "m=50 λ=1.0", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=1.0], paper: [84.58, 55.03, 53.00, 49.52]}
    - {label: "m=50 λ=2.0", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=2.0], paper: [84.35, 54.82, 52.79, 49.25]}
    - {label: "m=50 λ=3.0", recipe: cifar10-trades-ams, set: [ams.stages=4, ams.weight=3.0], paper: [84.30, 54.63, 52.51, 49.57]}

table5:
  title: "The cost of the interval m (the paper's hours are on its own hardware)"
  columns: [best.autoattack, best.clean, bank_mb, hours]
  set: [select=test]
  rows:
    - {label: "m=10", recipe: cifar10-trades-ams, set: [ams.stages=20], paper: [51.32, 83.78, 853.6, 23.12]}
    - {label: "m=20", recipe: cifar10-trades-ams, paper: [51.22, 84.86, 426.8, 17.56]}
    - {label: "m=30", recipe: cifar10-trades-ams, set: [ams.stages=6.667], paper: [50.97, 84.91, 256.08, 15.77]}
    - {label: "m=50", recipe: cifar10-trades-ams, set: [ams.stages=4], paper: [51.04, 85.12, 170.72, 13.01]}

table6:
  title: "Remedies for robust overfitting, on PGD-10"
  columns: *best-and-final
  set: [select=test]
  rows:
    - {label: "PGD-10", recipe: cifar10-pgd, paper: [85.29, 85.74, 52.31, 45.08, 51.67, 44.36, 47.70, 41.79]}
    - {label: "PGD-10+AWP", recipe: cifar10-pgd-awp, paper: [83.54, 84.23, 54.91, 53.88, 52.05, 50.83, 50.58, 49.65]}
    - {label: "PGD-10+SAT", recipe: cifar10-pgd-sat, paper: [82.92, 82.07, 53.11, 52.74, 52.23, 51.86, 50.25, 49.68]}
    - {label: "PGD-10+TE", recipe: cifar10-pgd-te, paper: [82.41, 82.93, 54.85, 53.41, 52.47, 51.88, 50.62, 49.74]}
    - {label: "PGD-10+LS", recipe: cifar10-pgd-ls, paper: [82.88, 85.22, 53.34, 48.66, 51.06, 47.83, 49.11, 44.52]}
    - {label: "PGD-10+AMS", recipe: cifar10-pgd-ams, paper: [85.45, 85.79, 55.83, 55.17, 53.17, 52.74, 51.63, 51.21]}

table7:
  title: "Remedies for robust overfitting, on TRADES"
  columns: *best-and-final
  set: [select=test]
  rows:
    - {label: "TRADES", recipe: cifar10-trades, paper: [83.25, 84.36, 53.29, 50.01, 49.98, 48.03, 49.11, 46.37]}
    - {label: "TRADES+AWP", recipe: cifar10-trades-awp, paper: [83.27, 84.88, 54.33, 53.02, 51.74, 50.12, 50.39, 49.27]}
    - {label: "TRADES+SAT", recipe: cifar10-trades-sat, paper: [82.97, 82.36, 53.24, 52.86, 52.35, 51.88, 50.46, 49.87]}
    - {label: "TRADES+TE", recipe: cifar10-trades-te, paper: [82.65, 83.21, 55.07, 54.11, 52.64, 52.16, 50.83, 49.82]}
    - {label: "TRADES+LS", recipe: cifar10-trades-ls, paper: [83.05, 84.14, 53.86, 51.65, 51.35, 50.24, 49.76, 47.82]}
    - {label: "TRADES+AMS", recipe: cifar10-trades-ams, paper: [84.86, 85.27, 55.59, 55.01, 53.31, 52.86, 51.22, 50.57]}

table8:
  title: "Continual-learning methods, on PGD-10"
  columns: *best-and-final
  set: [select=test]
  rows:
    - {label: "PGD-10", recipe: cifar10-pgd, paper: [85.29, 85.74, 52.31, 45.08, 51.67, 44.36, 47.70, 41.79]}
    - {label: "PGD-10+ER", recipe: cifar10-pgd-er, paper: [82.72, 83.45, 52.44, 49.28, 50.85, 46.97, 47.81, 43.36]}
    - {label: "PGD-10+DER", recipe: cifar10-pgd-der, paper: [82.78, 83.16, 52.51, 49.44, 50.93, 47.21, 48.02, 43.68]}
    - {label: "PGD-10+GCR", recipe: cifar10-pgd-gcr, paper: [82.21, 82.92, 51.39, 48.36, 49.85, 46.63, 47.11, 42.81]}
    - {label: "PGD-10+EWC", recipe: cifar10-pgd-ewc, paper: [83.21, 83.94, 53.87, 53.16, 51.24, 50.36, 49.53, 48.78]}
    - {label: "PGD-10+LwF", recipe: cifar10-pgd-lwf, paper: [83.84, 84.45, 54.76, 54.02, 52.82, 52.05, 50.45, 49.36]}
    - {label: "PGD-10+DGC", recipe: cifar10-pgd-dgc, paper: [82.95, 83.46, 52.58, 49.47, 51.10, 47.28, 48.11, 43.74]}
    - {label: "PGD-10+AMS", recipe: cifar10-pgd-ams, paper: [84.45, 85.79, 55.83, 55.17, 53.17, 52.74, 51.63, 51.21]}

table9:
  title: "Continual-learning methods, on TRADES"
  columns: *best-and-final
  set: [select=test]
  rows:
    - {label: "TRADES", recipe: cifar10-trades, paper: [83.25, 84.36, 53.29, 50.01, 49.98, 48.03, 49.11, 46.37]}
    - {label: "TRADES+ER", recipe: cifar10-trades-er, paper: [80.86, 81.74, 53.47, 51.53, 50.33, 48.46, 49.82, 47.21]}
    - {label: "TRADES+DER", recipe: cifar10-trades-der, paper: [81.01, 81.68, 53.55, 51.69, 50.47, 48.82, 50.05, 47.54]}
    - {label: "TRADES+GCR", recipe: cifar10-trades-gcr, paper: [80.92, 81.73, 53.31, 51.58, 49.84, 48.23, 48.64, 46.25]}
    - {label: "TRADES+EWC", recipe: cifar10-trades-ewc, paper: [83.75, 84.63, 54.15, 53.67, 51.73, 50.82, 50.37, 49.29]}
    - {label: "TRADES+LwF", recipe: cifar10-trades-lwf, paper: [84.32, 85.01, 54.99, 54.31, 52.86, 52.45, 50.68, 49.81]}
    - {label: "TRADES+DGC", recipe: cifar10-trades-dgc, paper: [81.17, 82.25, 53.69, 51.64, 50.53, 48.90, 50.12, 47.69]}
    - {label: "TRADES+AMS", recipe: cifar10-trades-ams, paper: [84.86, 85.27, 55.59, 55.01, 53.31, 52.86, 51.22, 50.57]}

table10:
  title: "The L2 threat model"
  columns: [best.clean, final.clean, best.pgd20, final.pgd20]
  set: [select=test]
  rows:
    - {label: "CIFAR-10 PGD-10", recipe: cifar10-pgd-l2, paper: [87.85, 88.03, 70.28, 67.54]}
    - {label: "CIFAR-10 PGD-10+AMS", recipe: cifar10-pgd-ams-l2, paper: [88.21, 88.69, 72.95, 72.13]}
    - {label: "CIFAR-100 PGD-10", recipe: cifar100-pgd-l2, paper: [60.05, 62.54, 43.52, 38.21]}
    - {label: "CIFAR-100 PGD-10+AMS", recipe: cifar100-pgd-ams-l2, paper: [64.88, 65.67, 45.02, 43.96]}
    - {label: "SVHN PGD-10", recipe: svhn-pgd-l2, paper: [92.95, 93.21, 72.85, 70.68]}
    - {label: "SVHN PGD-10+AMS", recipe: svhn-pgd-ams-l2, paper: [93.25, 93.96, 73.10, 72.58]}

table11:
  title: "Black-box transfer from a separately trained PGD-AT model"
  columns: [best.clean, best.transfer-pgd20, best.transfer-cw20]
  set: [select=test]
  rows:
    - {label: "CIFAR-10 PGD-10", recipe: cifar10-pgd, surrogate: cifar10-pgd, paper: [85.29, 58.52, 56.31]}
    - {label: "CIFAR-10 PGD-10+AMS", recipe: cifar10-pgd-ams, surrogate: cifar10-pgd, paper: [85.45, 62.38, 60.47]}
    - {label: "CIFAR-100 PGD-10", recipe: cifar100-pgd, surrogate: cifar100-pgd, paper: [58.12, 36.15, 33.07]}
    - {label: "CIFAR-100 PGD-10+AMS", recipe: cifar100-pgd-ams, surrogate: cifar100-pgd, paper: [58.87, 39.73, 37.56]}
    - {label: "SVHN PGD-10", recipe: svhn-pgd, surrogate: svhn-pgd, paper: [89.12, 58.92, 54.46]}
    - {label: "SVHN PGD-10+AMS", recipe: svhn-pgd-ams, surrogate: svhn-pgd, paper: [90.77, 66.23, 63.64]}

table12:
  title: "Forgetting with AMS"
  columns: [stage1, stage2, stage3, stage4, stage5, faa, ff_tabulated, ff]
  set: [forgetting.stages=5]
  rows:
    - {label: "CIFAR-10 Linf", recipe: cifar10-pgd-ams, paper: [92.54, 94.28, 95.77, 97.82, 98.20, 95.72, 4.28]}
    - {label: "CIFAR-10 L2", recipe: cifar10-pgd-ams-l2, paper: [90.83, 96.71, 97.84, 95.82, 96.25, 95.49, 4.51]}
    - {label: "CIFAR-100 Linf", recipe: cifar100-pgd-ams, paper: [86.17, 96.59, 96.35, 93.13, 95.17, 93.48, 6.52]}
    - {label: "CIFAR-100 L2", recipe: cifar100-pgd-ams-l2, paper: [87.75, 95.73, 95.34, 96.40, 97.65, 94.57, 5.43]}
    - {label: "SVHN Linf", recipe: svhn-pgd-ams, paper: [92.17, 97.36, 97.67, 98.20, 97.89, 96.66, 3.34]}
    - {label: "SVHN L2", recipe: svhn-pgd-ams-l2, paper: [94.62, 94.42, 97.64, 97.74, 98.14, 96.51, 3.49]}
    - {label: "TinyImageNet Linf", recipe: tinyimagenet-pgd-ams, paper: [72.53, 86.81, 83.18, 87.59, 88.56, 83.73, 16.27]}
    - {label: "TinyImageNet L2", recipe: tinyimagenet-pgd-ams-l2, paper: [75.37, 86.90, 85.63, 88.93, 92.23, 85.81, 14.19]}

table13:
  title: "ViT and VGG16"
  columns: [best.clean, best.autoattack]
  set: [select=test]
  rows:
    - {label: "ViT TRADES", recipe: cifar10-trades-vit, paper: [85.11, 47.04]}
    - {label: "ViT TRADES+AMS", recipe: cifar10-trades-ams-vit, paper: [85.36, 49.62]}
    - {label: "VGG16 TRADES", recipe: cifar10-trades-vgg16, paper: [79.66, 44.19]}
    - {label: "VGG16 TRADES+AMS", recipe: cifar10-trades-ams-vgg16, paper: [81.03, 45.79]}

table14:
  title: "With and without RLC"
  columns: [best.clean, best.autoattack]
  set: [select=test]
  rows:
    - {label: "CIFAR-10 TRADES+AMS", recipe: cifar10-trades-ams, paper: [84.86, 51.22]}
    - {label: "CIFAR-10 TRADES+AMS without RLC", recipe: cifar10-trades-ams, set: [ams.reweight=false], paper: [84.72, 50.08]}
    - {label: "CIFAR-10 PGD-10+AMS", recipe: cifar10-pgd-ams, paper: [85.45, 51.63]}
    - {label: "CIFAR-10 PGD-10+AMS without RLC", recipe: cifar10-pgd-ams, set: [ams.reweight=false], paper: [85.66, 50.31]}
    - {label: "CIFAR-100 TRADES+AMS", recipe: cifar100-trades-ams, paper: [60.03, 28.05]}
    - {label: "CIFAR-100 TRADES+AMS without RLC", recipe: cifar100-trades-ams, set: [ams.reweight=false], paper: [60.11, 27.62]}
    - {label: "CIFAR-100 PGD-10+AMS", recipe: cifar100-pgd-ams, paper: [58.87, 28.31]}
    - {label: "CIFAR-100 PGD-10+AMS without RLC", recipe: cifar100-pgd-ams, set: [ams.reweight=false], paper: [58.83, 27.58]}

figure3:
  title: "Appendix B.1: accuracy on the first stage's examples, after a fresh model learns each stage's in turn"
  columns: [sequential1, sequential2, sequential3, sequential4, sequential5]
  set: [forgetting.collect=last-epoch]
  rows:
    - {label: "CIFAR-10", recipe: cifar10-pgd, paper: [93.30, null, null, null, 42.24]}
    - {label: "CIFAR-100", recipe: cifar100-pgd}
    - {label: "SVHN", recipe: svhn-pgd}
    - {label: "TinyImageNet", recipe: tinyimagenet-pgd}

figure4:
  title: "t-SNE of each stage's adversarial examples (drawn in the HTML page)"
  columns: [faa]
  set: [forgetting.stages=10]
  rows:
    - {label: "MNIST PGD-10", recipe: mnist-pgd}

# The appendix of Fan et al., "When Does Contrastive Learning Preserve Adversarial Robustness from Pretraining to
# Finetuning?" (NeurIPS 2021)

tableA1:
  title: "The cost of fine-tuning (the paper's seconds are on four TITAN Xp cards)"
  columns: [epoch_seconds]
  set: [select=test]
  rows:
    - {label: "SLF", recipe: cifar10-advcl-slf, init: cifar10-advcl, paper: [5.58]}
    - {label: "AFF", recipe: cifar10-advcl-aff, init: cifar10-advcl, paper: [136.08]}

tableA2:
  title: "The cost of pre-training (likewise)"
  columns: [epoch_seconds]
  set: []
  rows:
    - {label: "Supervised AT", recipe: cifar10-pgd-resnet18, paper: [69.55]}
    - {label: "AP-DPE", paper: [6979.58]}
    - {label: "RoCL", paper: [123.15]}
    - {label: "ACL", paper: [126.8]}
    - {label: "SimCLR", recipe: cifar10-simclr}
    - {label: "AdvCL", recipe: cifar10-advcl, paper: [377.89]}

tableA3:
  title: "SVHN and TinyImageNet, standard linear fine-tuning"
  columns: [best.pgd20, best.clean]
  set: [select=test]
  rows:
    - {label: "SVHN Supervised AT", recipe: svhn-advcl-slf, init: svhn-pgd-resnet18, paper: [41.03, 91.13]}
    - {label: "SVHN ACL", paper: [39.34, 89.64]}
    - {label: "SVHN SimCLR", recipe: svhn-advcl-slf, init: svhn-simclr}
    - {label: "SVHN AdvCL", recipe: svhn-advcl-slf, init: svhn-advcl, paper: [45.15, 92.85]}
    - {label: "TinyImageNet Supervised AT", recipe: tinyimagenet-advcl-slf, init: tinyimagenet-pgd-resnet18, paper: [16.03, 42.73]}
    - {label: "TinyImageNet ACL", paper: [17.25, 41.33]}
    - {label: "TinyImageNet SimCLR", recipe: tinyimagenet-advcl-slf, init: tinyimagenet-simclr}
    - {label: "TinyImageNet AdvCL", recipe: tinyimagenet-advcl-slf, init: tinyimagenet-advcl, paper: [19.39, 42.50]}

tableA4:
  title: "Transfer to STL-10, standard linear fine-tuning"
  columns: [best.pgd20, best.clean]
  set: [select=test]
  rows:
    - {label: "SVHN→STL-10 Supervised AT", recipe: stl10-advcl-slf, init: svhn-pgd-resnet18, paper: [13.81, 38.97]}
    - {label: "SVHN→STL-10 ACL", paper: [15.24, 38.53]}
    - {label: "SVHN→STL-10 SimCLR", recipe: stl10-advcl-slf, init: svhn-simclr}
    - {label: "SVHN→STL-10 AdvCL", recipe: stl10-advcl-slf, init: svhn-advcl, paper: [20.51, 40.73]}
    - {label: "TinyImageNet→STL-10 Supervised AT", recipe: stl10-advcl-slf, set: [image_size=64], init: tinyimagenet-pgd-resnet18, paper: [24.31, 60.93]}
    - {label: "TinyImageNet→STL-10 ACL", paper: [28.52, 59.64]}
    - {label: "TinyImageNet→STL-10 SimCLR", recipe: stl10-advcl-slf, set: [image_size=64], init: tinyimagenet-simclr}
    - {label: "TinyImageNet→STL-10 AdvCL", recipe: stl10-advcl-slf, set: [image_size=64], init: tinyimagenet-advcl, paper: [32.95, 62.08]}

figureA2:
  title: "Accuracy by PGD steps and radius: CIFAR-10, SLF and ALF (the paper gives curves, not numbers)"
  columns: &pgd-curves [best.pgd1, best.pgd5, best.pgd10, best.pgd20, best.pgd20@2/255, best.pgd20@4/255, best.pgd20@16/255]
  set: [select=test]
  rows:
    - {label: "Supervised AT SLF", recipe: cifar10-advcl-slf, init: cifar10-pgd-resnet18}
    - {label: "Supervised AT ALF", recipe: cifar10-advcl-alf, init: cifar10-pgd-resnet18}
    - {label: "SimCLR SLF", recipe: cifar10-advcl-slf, init: cifar10-simclr}
    - {label: "SimCLR ALF", recipe: cifar10-advcl-alf, init: cifar10-simclr}
    - {label: "AdvCL SLF", recipe: cifar10-advcl-slf, init: cifar10-advcl}
    - {label: "AdvCL ALF", recipe: cifar10-advcl-alf, init: cifar10-advcl}

figureA3:
  title: "Accuracy by PGD steps and radius: CIFAR-10 to STL-10 (the paper gives curves, not numbers)"
  columns: *pgd-curves
  set: [select=test]
  rows:
    - {label: "Supervised AT SLF", recipe: stl10-advcl-slf, init: cifar10-pgd-resnet18}
    - {label: "SimCLR SLF", recipe: stl10-advcl-slf, init: cifar10-simclr}
    - {label: "AdvCL SLF", recipe: stl10-advcl-slf, init: cifar10-advcl}

figureA4:
  title: "Accuracy by PGD steps and radius: CIFAR-100 (the paper gives curves, not numbers)"
  columns: *pgd-curves
  set: [select=test]
  rows:
    - {label: "Supervised AT SLF", recipe: cifar100-advcl-slf, init: cifar100-pgd-resnet18}
    - {label: "SimCLR SLF", recipe: cifar100-advcl-slf, init: cifar100-simclr}
    - {label: "AdvCL SLF", recipe: cifar100-advcl-slf, init: cifar100-advcl}

cpu-study:
  title: "Ours: AMS and its cheapest rivals on 4,096 CIFAR-10 images, three seeds"
  columns: [best.clean, final.clean, best.fast, final.fast]
  set: [model=small, train_images=4096, augment=none, epochs=30, validate_every=2]
  rows:
    - {label: "PGD-AT, seed 0", recipe: cifar10-pgd, set: [seed=0, forgetting.stages=5]}
    - {label: "AMS, seed 0", recipe: cifar10-pgd-ams, set: [seed=0, forgetting.stages=5]}
    - {label: "AMS without RLC, seed 0", recipe: cifar10-pgd-ams, set: [seed=0, ams.reweight=false]}
    - {label: "LwF, seed 0", recipe: cifar10-pgd-lwf, set: [seed=0]}
    - {label: "averaging, seed 0", recipe: cifar10-pgd-ema, set: [seed=0]}
    - {label: "PGD-AT, seed 1", recipe: cifar10-pgd, set: [seed=1, forgetting.stages=5]}
    - {label: "AMS, seed 1", recipe: cifar10-pgd-ams, set: [seed=1, forgetting.stages=5]}
    - {label: "AMS without RLC, seed 1", recipe: cifar10-pgd-ams, set: [seed=1, ams.reweight=false]}
    - {label: "LwF, seed 1", recipe: cifar10-pgd-lwf, set: [seed=1]}
    - {label: "averaging, seed 1", recipe: cifar10-pgd-ema, set: [seed=1]}
    - {label: "PGD-AT, seed 2", recipe: cifar10-pgd, set: [seed=2, forgetting.stages=5]}
    - {label: "AMS, seed 2", recipe: cifar10-pgd-ams, set: [seed=2, forgetting.stages=5]}
    - {label: "AMS without RLC, seed 2", recipe: cifar10-pgd-ams, set: [seed=2, ams.reweight=false]}
    - {label: "LwF, seed 2", recipe: cifar10-pgd-lwf, set: [seed=2]}
    - {label: "averaging, seed 2", recipe: cifar10-pgd-ema, set: [seed=2]}
