from .summary import NumericSummary as NumericSummary
from .summary import numeric_summary as numeric_summary
from .taps import tap as tap
