name: torch
profile: torch  # the file of conf/trainer/ that predicts it
compile: false  # torch.compile for each layer
