# An H100 with slower NVLink. The link's rate is assumed.
like: h100
name: H800
pattern: '^(?!.*(PCIe|NVL\b)).*(?<![a-z\d])H800(?!\d)'
stored_with_reported_memory: true
link_gb_per_s: 170  # the nominal rate is 200 each way
