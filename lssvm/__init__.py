"""Online least-squares support vector machines.

Names are imported on first use: `import lssvm` loads neither SciPy nor scikit-learn, and only the two
estimators need scikit-learn.
"""

lazy from lssvm.budget import Budget
lazy from lssvm.estimators import LSSVC, LSSVR
lazy from lssvm.exact import ExactModel
lazy from lssvm.fixed_size import FixedSizeModel
lazy from lssvm.gram import Kernel

__all__ = ["LSSVC", "LSSVR", "Budget", "ExactModel", "FixedSizeModel", "Kernel"]
