"""The methods, by the name that `--method` takes. Each is imported only when it is chosen."""

METHODS = {
    "pearl": "engine.methods.pearl:Pearl",
    "pectp": "engine.methods.pectp:Pectp",
    "ranpac": "engine.methods.ranpac:RanPac",
    "simplecil": "engine.methods.simplecil:SimpleCil",
    "l2p": "engine.methods.l2p:L2p",
    "dualprompt": "engine.methods.dualprompt:DualPrompt",
    "coda": "engine.methods.coda:Coda",
    "aper-adapter": "engine.methods.aper:AperAdapter",
    "aper-vpt-deep": "engine.methods.aper:AperVptDeep",
    "aper-vpt-shallow": "engine.methods.aper:AperVptShallow",
    "aper-ssf": "engine.methods.aper:AperSsf",
    "ease": "engine.methods.ease:Ease",
}
