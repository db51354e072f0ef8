"""`overspill finetune`. Start reading at `command`, then `job`, then `tuning`."""
