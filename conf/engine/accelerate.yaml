name: accelerate
