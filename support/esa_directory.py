"""Synthetic values in the layout of the ESA Anomalies Dataset."""

import shutil

import numpy as np
import pandas as pd

from support.archive_rows import write_files

TABLES = {
    "channels.csv": "Channel,Subsystem,Physical Unit,Group,Target,Categorical\n"
    "channel_1,subsystem_1,physical_unit_1,1,YES,NO\n"
    "channel_2,subsystem_2,physical_unit_2,2,NO,YES\n"
    "channel_4,subsystem_2,physical_unit_2,2,NO,NO\n",
    "telecommands.csv": "Telecommand,Priority\ntelecommand_1,0\ntelecommand_2,3\n",
    "anomaly_types.csv": "ID,Class,Category\nid_1,class_1,Rare Event\nid_2,class_2,Anomaly\n",
}
LABELS = """ID,Channel,StartTime,EndTime
id_1,channel_1,2003-01-01T00:00:00.000Z,2003-01-02T00:00:00.000Z
id_1,channel_2,2003-01-01T06:00:00.000Z,2003-01-01T06:00:00.000Z
id_2,channel_2,2009-05-01T10:00:00.250Z,2009-05-01T11:00:00.000Z
"""
COUNTERS = [f"channel_{number}" for number in range(4, 12)]


def write_esa_directory(directory, row_count=100, tables_directory=None):
    """Write a 14-year mission. `tables_directory` has real metadata tables to copy."""
    write_files(directory, TABLES | {"labels.csv": LABELS})
    for name in TABLES if tables_directory else ():
        shutil.copyfile(tables_directory / name, directory / name)
    generator = np.random.default_rng(0)
    index = pd.DatetimeIndex(
        np.linspace(946_684_800, 1_388_534_370, row_count).astype("datetime64[s]")
    )
    for part in ("channels", "telecommands"):
        (directory / part).mkdir()
    for _, row in pd.read_csv(directory / "channels.csv").iterrows():
        values = generator.normal(size=row_count).astype(np.float32)
        if row.get("Categorical") == "YES":
            values = generator.choice(["state_1", "state_2"], row_count)
        elif row["Channel"] in COUNTERS:
            values = np.abs(values).cumsum()
        frame = pd.DataFrame({row["Channel"]: values}, index)
        frame.to_pickle(directory / "channels" / f"{row['Channel']}.zip")
    for name in pd.read_csv(directory / "telecommands.csv")["Telecommand"]:
        frame = pd.DataFrame({name: np.ones(2, np.uint8)}, index[[3, 7]])
        frame.to_pickle(directory / "telecommands" / f"{name}.zip")
    return directory
