# This runs examples/train_flax.py from the checkout. To run your own script instead, set engine.command.
name: command
profile: flax
command: "{python} examples/train_flax.py --mbs {mbs} --rematerialised {act_ckpt_layers}"
knobs: [mbs, act_ckpt_layers]
