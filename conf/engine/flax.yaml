# examples/train_flax.py, from the checkout. Put your own script in its place with engine.command.
name: command
profile: flax
command: "{python} examples/train_flax.py --mbs {mbs} --rematerialised {act_ckpt_layers}"
knobs: [mbs, act_ckpt_layers]
