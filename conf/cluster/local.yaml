type: local
