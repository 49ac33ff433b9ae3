type: kubernetes
