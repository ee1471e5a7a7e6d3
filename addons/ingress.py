"""mitmdump -s addons/ingress.py [--set npamp_config=FILE] [--set npamp_policy=WARD.md]"""

from npamp_guard.addons import ingress

addons = [ingress()]
