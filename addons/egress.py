"""mitmdump -s addons/egress.py --set npamp_config=FILE"""

from npamp_guard.addons import egress

addons = [egress()]
