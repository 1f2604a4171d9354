"""Writes small datasets in LeRobot's v2.1 layout, which LeRobot itself no longer writes."""

import json

import av
import numpy as np
import pandas

DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
CHUNK_SIZE = 2  # so that three episodes span two chunk directories


def write_video(path, frames, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, options={"crf": "10", "g": "2", "bf": "0"})
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        container.mux(stream.encode())


def write_v21_dataset(root, episodes, tasks, fps):
    """Each episode maps `action` and `state` to (ticks, size), and `images` to frames by camera. All have task 0."""
    frame_count, episode_rows, statistics_rows = 0, [], []
    for index, episode in enumerate(episodes):
        ticks = np.arange(len(episode["action"]))
        vectors = {"action": np.float32(episode["action"]), "observation.state": np.float32(episode["state"])}
        scalars = {"timestamp": np.float32(ticks / fps), "frame_index": ticks, "index": frame_count + ticks}
        table = pandas.DataFrame({name: list(values) for name, values in vectors.items()} | scalars)
        table = table.assign(episode_index=index, task_index=0)
        location = {"episode_chunk": index // CHUNK_SIZE, "episode_index": index}
        data_path = root / DATA_PATH.format(**location)
        data_path.parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(data_path)
        videos = {f"observation.images.{camera}": frames for camera, frames in episode["images"].items()}
        for key, frames in videos.items():
            write_video(root / VIDEO_PATH.format(video_key=key, **location), frames, fps)
        frame_count += len(ticks)
        episode_rows.append({"episode_index": index, "tasks": tasks[:1], "length": len(ticks)})
        statistics = {name: getattr(vectors["action"], name)(0).tolist() for name in ("min", "max", "mean", "std")}
        statistics_rows.append({"episode_index": index, "stats": {"action": statistics | {"count": [len(ticks)]}}})

    features = {name: {"dtype": "float32", "shape": values.shape[1:]} for name, values in vectors.items()}
    features |= {name: {"dtype": str(table[name].dtype), "shape": [1]} for name in table if name not in vectors}
    for key, frames in videos.items():
        features[key] = {"dtype": "video", "shape": frames[0].shape, "names": ["height", "width", "channels"]}
    info = {
        "codebase_version": "v2.1",
        "fps": fps,
        "features": features,
        "total_episodes": len(episodes),
        "total_frames": frame_count,
        "total_tasks": len(tasks),
        "total_chunks": location["episode_chunk"] + 1,
        "total_videos": len(episodes) * len(videos),
        "chunks_size": CHUNK_SIZE,
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH,
    }
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    task_rows = [{"task_index": index, "task": task} for index, task in enumerate(tasks)]
    for name, rows in (("tasks", task_rows), ("episodes", episode_rows), ("episodes_stats", statistics_rows)):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root
