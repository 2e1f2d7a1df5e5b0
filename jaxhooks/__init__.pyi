from . import debug as debug
from .checkpointing.reading import (
    best_checkpoint as best_checkpoint,
    checkpoints as checkpoints,
    latest_checkpoint as latest_checkpoint,
)
from .checkpointing.restoring import restore as restore
from .checkpointing.safetensors_saving import save_safetensors as save_safetensors
from .checkpointing.store import CheckpointInfo as CheckpointInfo
from .cluster.joining import initialize as initialize
from .data.epochs import epochs as epochs
from .data.global_batches import global_batches as global_batches
from .data.repeating import repeat as repeat
from .data.rows import data_shard as data_shard
from .devices.assignment import device_assignment as device_assignment
from .devices.mesh import make_mesh as make_mesh
from .engine.result import Member as Member, Result as Result
from .errors import (
    CheckpointError as CheckpointError,
    NanLossDuringTrainingError as NanLossDuringTrainingError,
    PeerError as PeerError,
    ReplayError as ReplayError,
    SpikeError as SpikeError,
)
from .evaluation.evaluator import evaluate as evaluate
from .evaluation.following import evaluate_checkpoints as evaluate_checkpoints
from .forks import Fork as Fork
from .hooks.basic import (
    CallbackHook as CallbackHook,
    FeedFnHook as FeedFnHook,
    FinalOpsHook as FinalOpsHook,
    GlobalStepWaiterHook as GlobalStepWaiterHook,
    StopAtStepHook as StopAtStepHook,
)
from .hooks.checkpoint_saver import CheckpointSaverHook as CheckpointSaverHook
from .hooks.counter import CounterHook as CounterHook
from .hooks.early_stopping import EarlyStoppingHook as EarlyStoppingHook
from .hooks.evaluation import EvalHook as EvalHook
from .hooks.evolution import EvolutionHook as EvolutionHook
from .hooks.goodput import GoodputHook as GoodputHook
from .hooks.histograms import GradientHook as GradientHook, HistogramHook as HistogramHook
from .hooks.metric_history import HistoryHook as HistoryHook
from .hooks.nan_tensor import NanTensorHook as NanTensorHook
from .hooks.profiler import ProfilerHook as ProfilerHook
from .hooks.progress_bar import ProgressBarHook as ProgressBarHook
from .hooks.provenance import ProvenanceHook as ProvenanceHook
from .hooks.reporting import (
    LoggingTensorHook as LoggingTensorHook,
    SummarySaverHook as SummarySaverHook,
)
from .hooks.spike import Spike as Spike, SpikeHook as SpikeHook
from .hooks.step_counter import StepCounterHook as StepCounterHook
from .hooks.watchdog import WatchdogHook as WatchdogHook
from .loop import Loop as Loop
from .population.members import Change as Change, Population as Population, grid as grid
from .programs.tracing import StepCall as StepCall
from .protocol.hook import Context as Context, Hook as Hook, Settings as Settings
from .protocol.schedule import Schedule as Schedule
from .protocol.views import Activity as Activity, Halt as Halt, Program as Program, Run as Run
from .reader import history as history
from .serving.exporting import export as export
from .serving.loading import (
    ExportedModel as ExportedModel,
    Signature as Signature,
    load_export as load_export,
)
from .serving.prediction import predict as predict
from .steps.step import make_step as make_step
from .steps.train_state import TrainState as TrainState, make_state as make_state
from .summaries.mlflow_writer import MlflowWriter as MlflowWriter
from .summaries.series import History as History, Series as Series
from .summaries.wandb_writer import WandbWriter as WandbWriter
from .summaries.writer import Histogram as Histogram, JobInfo as JobInfo, Writer as Writer
from .training import train as train
