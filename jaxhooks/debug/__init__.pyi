from .costing.tables import Cost as Cost, Costs as Costs
from .linting.findings import Finding as Finding
from .nan.failed_step import FailedStep as FailedStep, load_failed_step as load_failed_step
from .nan.origin import Origin as Origin
from .past.diffing import Difference as Difference, diff as diff
from .past.past_step import PastStep as PastStep
from .past.replaying import replay as replay
from .questions import costs as costs, lint as lint
from .remote.grpc_hook import GrpcDebugHook as GrpcDebugHook
from .remote.job import Event as Event, Job as Job
from .remote.server import DebugServer as DebugServer
from .summary import NumericSummary as NumericSummary, numeric_summary as numeric_summary
from .watch.choice import Watchable as Watchable
from .watch.dumps import DumpHook as DumpHook, DumpReader as DumpReader
from .watch.taps import tap as tap
