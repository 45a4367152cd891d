"""Each method written plainly on timm's own modules: two full passes, stacked features, no custom kernel.

In eager fp32 this is the reference that the engine is tested against. With `tuned=True` it is *stock*, the baseline of
every ratio: autocast on 16-bit frozen weights, the fastest SDPA backend, `torch.compile` on each block and on the
losses, a fused optimiser, and the whole step in one CUDA graph. It takes only its starting values from the engine.
"""

from bench.stock.adapted import StockAdapter, StockEase, StockSsf, StockVpt
from bench.stock.attention import attend, best_backend
from bench.stock.base import Stock, opg
from bench.stock.nacre import StockNacre
from bench.stock.pearl import StockPearl
from bench.stock.pectp import StockPectp
from bench.stock.pools import StockCoda, StockDualPrompt, StockL2p

__all__ = ["STOCK", "Stock", "attend", "best_backend", "opg"]

STOCK: dict[str, type[Stock]] = {
    "nacre": StockNacre,
    "pearl": StockPearl,
    "pectp": StockPectp,
    "ranpac": StockAdapter,
    "l2p": StockL2p,
    "dualprompt": StockDualPrompt,
    "coda": StockCoda,
    "aper-adapter": StockAdapter,
    "aper-vpt-deep": StockVpt,
    "aper-vpt-shallow": StockVpt,
    "aper-ssf": StockSsf,
    "ease": StockEase,
}
