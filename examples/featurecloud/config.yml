silomark_train:
  file: patients.csv
  owner: Our consortium
  data:
    label: outcome
  training:
    rounds: 10

silomark_mark:
  owner: Our hospital

silomark_privatize:
  epsilon: 1
  clip: 5

silomark_sanitize:
  defences: [low-bits]
