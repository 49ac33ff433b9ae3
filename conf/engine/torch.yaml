name: torch
profile: torch  # the file of conf/trainer/ that predicts it
