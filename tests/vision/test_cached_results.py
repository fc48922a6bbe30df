"""Cached loaders give what stock fastai's give."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    BBoxBlock,
    BBoxLblBlock,
    CategoryBlock,
    CropPad,
    DataBlock,
    Datasets,
    DihedralItem,
    FlipItem,
    ImageBlock,
    ImageDataLoaders,
    MaskBlock,
    PILImage,
    PILImageBW,
    PointBlock,
    RandomCrop,
    RandomResizedCrop,
    RandomSplitter,
    RatioResize,
    RegressionBlock,
    Resize,
    SkipItemException,
    TensorImage,
    TfmdLists,
    ToTensor,
    Transform,
    TransformBlock,
    fastuple,
)
from image_samples import assert_same_batches, gap, item, loaders, picture, sorted_files, write_photos
from PIL import Image, ImageOps

from fastai_memsafe.all import cache_items
from fastai_memsafe.vision.item_store import ItemStore, read_record


def cached(dls, store, **options):
    return cache_items(dls, store, n_workers=0, **options)


def stored_sizes(dl):
    route = dl._route
    return {
        tuple(route.division.recipe.read(read_record(route.found.data, *span))[0][0].size) for span in route.found.spans
    }


TUNED = {
    "crop": lambda: [Resize(48)],
    "oblong": lambda: [Resize((40, 56))],
    "pad": lambda: [Resize(48, "pad")],
    "zeros": lambda: [Resize(96, "pad", "zeros")],
    "squish": lambda: [Resize(48, "squish")],
    "bicubic": lambda: [Resize(48, resamples=(Image.BICUBIC, Image.NEAREST))],
    "enlarged": lambda: [Resize(224)],
    "flip": lambda: [FlipItem(), Resize(48)],
    "dihedral": lambda: [DihedralItem(), Resize((40, 56))],
    "random crop": lambda: [RandomCrop(110)],
    "crop and pad": lambda: [CropPad(130, "border")],
    "random resized crop": lambda: [RandomResizedCrop(64), FlipItem()],
    "two crops": lambda: [Resize(64, "squish"), RandomCrop(48)],
}


@pytest.mark.parametrize("name", TUNED)
def test_fastais_transforms_take_the_tuned_route_and_give_its_pixels(photos, store, name):
    stock = loaders(photos, TUNED[name]())
    dls = cached(stock, store)
    assert dls.train.has_threads and dls.valid.has_threads
    assert_same_batches(dls.valid, stock.valid)
    gaps = [gap(item(dls.train, p, seed)[0], item(stock.train, p, seed)[0]) for seed, p in enumerate(range(16))]
    assert np.mean(gaps) < 2
    for (x, y), (stock_x, stock_y) in zip(dls.train, stock.train, strict=True):
        assert (type(x), x.shape, x.dtype, x.stride()) == (TensorImage, stock_x.shape, stock_x.dtype, stock_x.stride())
        assert type(y) is type(stock_y) and torch.equal(y, stock_y)


@pytest.mark.parametrize("step", [Resize(32), RandomResizedCrop(32, min_scale=0.35)])
def test_crops_have_stock_fastais_distribution_and_differ_in_each_epoch(tmp_path, store, step):
    "Red says how far right a pixel was, and green how far down, so a crop's corners tell where it was cut."
    (folder := tmp_path / "photos" / "a").mkdir(parents=True)
    red, green = np.meshgrid(np.linspace(0, 255, 400), np.linspace(0, 255, 300))
    Image.fromarray(np.dstack([red, green, red]).astype(np.uint8)).save(folder / "0.png")
    stock = loaders(folder, step, get_items=lambda _: [folder / "0.png"] * 300, bs=50)
    dls = cached(stock, store)

    def corners(dl):
        x = torch.cat([x for _ in range(3) for x, _ in dl]).as_subclass(torch.Tensor)
        return torch.cat([x[:, :2, 0, 0], x[:, :2, -1, -1]], 1)

    random.seed(0)
    ours, theirs, levels = corners(dls.train), corners(stock.train), torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    assert (ours.quantile(levels, 0) - theirs.quantile(levels, 0)).abs().max() < 0.05
    assert not torch.equal(ours[:200], ours[200:400]) and not torch.equal(ours[:50], ours[50:100])


def test_a_seeded_run_repeats_on_any_number_of_threads_and_leaves_the_generators_alone(photos, store, monkeypatch):
    runs = []
    for n_threads in (1, 3):
        monkeypatch.setattr("fastai_memsafe.vision.cached_loader._MOST_THREADS", n_threads)
        random.seed(3)
        stock = loaders(photos, RandomResizedCrop(32), bs=16)
        state = random.getstate()
        runs.append(list(cached(stock, store).train))
        assert random.getstate() == state
    assert_same_batches(*runs)


def brighten(image: PILImage):
    return image.point(lambda value: min(value + 9, 255))


def test_images_are_shrunk_only_where_that_keeps_the_transforms_meaning(tmp_path):
    photos = write_photos(tmp_path / "photos", sizes=[(400, 300)])
    for number, (steps, options, size) in enumerate(
        [
            ([Resize(60)], {}, (80, 60)),
            ([Resize(60, "pad")], {}, (60, 45)),
            ([RatioResize(60)], {}, (60, 45)),
            ([RandomResizedCrop(30, min_scale=0.25)], {}, (80, 60)),
            ([RandomCrop(60)], {}, (400, 300)),
            ([brighten, Resize(60)], {}, (400, 300)),
            ([brighten, Resize(60)], {"size": 90}, (120, 90)),
        ]
    ):
        stock = loaders(photos, steps)
        dls = cached(stock, tmp_path / str(number), **options)
        (found,) = stored_sizes(dls.train)
        assert np.abs(np.subtract(found, size)).max() <= 1
        assert dls.train.one_batch()[0].shape == stock.train.one_batch()[0].shape
        if not isinstance(steps[0], RatioResize):
            assert_same_batches(dls.valid, stock.valid)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I", "I;16", "F"])
def test_every_mode(tmp_path, store, mode):
    class AsSaved(PILImage):
        _open_args = {}

    for number in range(6):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image = picture(number, (80, 60))
        (image.convert("L") if mode == "I;16" else image).convert(mode).save(folder / f"{number}.tiff")
    stock = loaders(tmp_path / "photos", Resize(30, "squish", "zeros"), (ImageBlock(AsSaved), CategoryBlock), bs=2)
    dls = cached(stock, store)
    for ours, theirs in zip(dls.loaders, stock.loaders, strict=True):
        assert torch.equal(item(ours, 1, 0)[0], item(theirs, 1, 0)[0])


def test_grey_images_from_arrays_with_regression(store):
    arrays = [np.array(picture(number, (28, 28)).convert("L")) for number in range(12)]
    block = DataBlock((ImageBlock(PILImageBW), RegressionBlock), get_y=np.mean, splitter=RandomSplitter(0.5, 1))
    stock = block.dataloaders(arrays, bs=3, num_workers=0)
    dls = cached(stock, store)
    assert_same_batches([*dls.train, *dls.valid], [*stock.train, *stock.valid])


def test_a_frame_with_several_labels_and_a_label_corrected_in_place(photos, store):
    names = [str(file.relative_to(photos)) for file in sorted_files(photos)]
    frame = pd.DataFrame({"file": names, "tags": ["x", "x y", "y z"] * 8})
    options = {"label_delim": " ", "seed": 1, "bs": 4, "num_workers": 0, "item_tfms": Resize(32, "squish")}
    stock = ImageDataLoaders.from_df(frame, photos, **options)
    dls = cached(stock, store)
    assert dls.train.has_threads
    assert_same_batches(dls.valid, stock.valid)
    for pipeline in stock.valid.dataset.tls:
        pipeline.items.iloc[0] = [names[0], "z"]
    assert_same_batches(dls.valid, stock.valid)


def test_files_that_are_swapped_in_place_are_followed_and_kept_batches_stay(photos, store):
    stock = loaders(photos, bs=1)
    dl = cached(stock.valid, store)
    assert dl._route.found._listed is stock.valid.items
    for pipeline in stock.valid_ds.tls:
        pipeline.items[0], pipeline.items[1] = pipeline.items[1], pipeline.items[0]
    dl.after_batch = stock.valid.after_batch = type(dl.after_batch)()
    kept = [x.numpy()[0, 1:] for x, _ in dl]
    assert np.array_equal(kept, [x.numpy()[0, 1:] for x, _ in stock.valid])


def write_marked(folder):
    "Dark images with a bright square, and the square's box in each."
    boxes, rng = {}, random.Random(0)
    (folder / "masks").mkdir(parents=True)
    (folder / "images").mkdir()
    for number in range(12):
        x, y = rng.randrange(160, 200), rng.randrange(110, 150)
        mask = np.zeros((300, 400), np.uint8)
        mask[y : y + 40, x : x + 40] = 1
        Image.fromarray(mask).save(folder / "masks" / f"{number}.png")
        Image.fromarray(mask * 255).convert("RGB").save(folder / "images" / f"{number}.png")
        boxes[f"{number}.png"] = [x, y, x + 40, y + 40]
    return boxes


def centre(image):
    "Of the bright pixels, from -1 to 1."
    weights = image[0].numpy().astype(float)
    rows, columns = np.indices(weights.shape) + 0.5
    return (
        2
        * np.array([(columns * weights).sum() / weights.shape[1], (rows * weights).sum() / weights.shape[0]])
        / weights.sum()
        - 1
    )


@pytest.mark.parametrize("steps", [[Resize(96)], [Resize((64, 96), "squish")], [RandomResizedCrop(64, min_scale=0.6)]])
def test_masks_points_and_boxes_stay_on_their_pixels(tmp_path, steps):
    boxes, images = write_marked(tmp_path), tmp_path / "images"

    def both(name, blocks, get_y, **block):
        stock = loaders(images, steps, (ImageBlock, *blocks), get_y=get_y, **block)
        dls = cached(stock, tmp_path / name)
        routes = [dl._route for dl in dls.loaders]
        dls.show_batch(max_n=1)
        assert max(max(stored_sizes(dls.train))) < 200
        assert_same_batches(dls.valid, stock.valid)
        assert [dl._route for dl in dls.loaders] == routes  # nothing was planned again
        return dls.train

    masked = both("a", [MaskBlock(["no", "yes"])], lambda file: tmp_path / "masks" / file.name)
    assert masked.has_threads
    for x, mask in masked:
        assert ((x[:, 0] > 0.5).numpy() != mask.numpy()).mean() < 0.006 and mask.max() == 1
    for x, points in both("b", [PointBlock], lambda file: np.add(boxes[file.name][:2], 20)):
        assert np.allclose([centre(image) for image in x], points[:, 0], atol=0.02)
    getters = [lambda file: [boxes[file.name]], lambda file: ["square"]]
    for x, found, _ in both("c", [BBoxBlock, BBoxLblBlock], getters, n_inp=1):
        assert np.allclose([centre(image) for image in x], (found[:, 0, :2] + found[:, 0, 2:]) / 2, atol=0.02)


def test_the_images_of_a_pair_are_cropped_alike(photos, store):
    stock = loaders(photos, RandomResizedCrop(32, min_scale=0.5), (ImageBlock, ImageBlock), get_y=lambda file: file)
    dls = cached(stock, store)
    assert_same_batches(dls.valid, stock.valid)
    assert all(torch.equal(x, y) for x, y in dls.train)


class Pair(fastuple):
    pass


def test_one_transform_that_gives_the_whole_item(photos, store):
    def load(file):
        return Pair(PILImage.create(file), PILImage.create(PILImage.create(file).rotate(180))), int(file.stem)

    lists = TfmdLists(sorted_files(photos), Transform(load), splits=[range(16), range(16, 24)])
    stock = lists.dataloaders(4, after_item=[Resize(32), ToTensor], num_workers=0)
    dls = cached(stock, store)
    assert_same_batches(dls.valid, stock.valid)
    assert (
        type(item(dls.train, 0, 0)[0]) is Pair and gap(item(dls.train, 0, 0)[0][1], item(stock.train, 0, 0)[0][1]) < 3
    )


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, lambda array: TensorImage(array).bfloat16()])
def test_costly_arrays_are_kept_as_they_are(tmp_path, store, kind):
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", np.random.default_rng(number).random((1, 40, 50), np.float32))
    files = sorted(tmp_path.glob("*.npy"))
    dataset = Datasets(
        files, [[lambda file: kind(np.load(file))], [lambda file: int(file.stem)]], splits=[range(8), range(8, 12)]
    )
    stock = dataset.dataloaders(4, num_workers=0)
    dls = cached(stock, store)
    expected = [*stock.train, *stock.valid]
    for file in files:
        file.unlink()
    assert_same_batches([*dls.train, *dls.valid], expected)


def test_an_unknown_transform_sees_the_images_exif_data(tmp_path, store):
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(6):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture(number, (80, 60)).save(folder / f"{number}.jpg", exif=exif)

    def upright(image: PILImage):
        return ImageOps.exif_transpose(image)

    stock = loaders(tmp_path / "photos", [upright], bs=2)
    assert_same_batches(cached(stock, store).train, stock.train)


own_generator = np.random.default_rng(0)
RANDOM = {
    "global": lambda: random.random(),
    "torch": lambda: torch.rand(()).item(),
    "own": lambda: own_generator.random(),
    "new": lambda: np.random.default_rng().random(),
    "new of Python's": lambda: random.Random().random(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_rarely_random_step_is_never_frozen(photos, store, name):
    draw = RANDOM[name]

    def rarely_dark(image: PILImage):
        return image.point(lambda value: 0) if draw() < 1e-6 else image

    block = TransformBlock(type_tfms=[PILImage.create, rarely_dark])
    dls = cached(loaders(photos, Resize(32), (block, CategoryBlock)), store)
    assert all(dl._route.division.fields[0].rest[0].name.endswith("rarely_dark") for dl in dls.loaders)
    valid = cached(loaders(photos, [rarely_dark, Resize(32)]), store).valid
    assert valid._route.division.recipe.baked == []


def test_loading_that_is_random_for_one_item_is_random_in_every_epoch(photos, store):
    def load(file):
        shade = random.randrange(256) if file.stem == "005" else 7
        return PILImage.create(np.full((40, 40, 3), shade, np.uint8))

    dataset = Datasets(sorted_files(photos), [[load], [lambda file: int(file.stem)]])
    dl = cached(dataset.dataloaders(4, after_item=ToTensor, num_workers=0).train, store)
    shades = [{int(n): int(image[0, 0, 0]) for x, y in dl for image, n in zip(x, y, strict=True)} for _ in range(6)]
    assert len({epoch[5] for epoch in shades}) > 1 and {epoch[4] for epoch in shades} == {7}


def test_a_loader_with_nothing_repeatable_stays_as_it_is(photos, store, capsys):
    files = sorted_files(photos)
    dataset = Datasets(files, [[lambda _: PILImage.create(random.choice(files))]])
    stock = dataset.dataloaders(4, after_item=[Resize(8), ToTensor], num_workers=2).train
    dl = cached(stock, store)
    assert type(dl) is type(stock) and dl.fake_l.num_workers == 2 and "loads as before" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["image", "label"])
def test_skipped_items_are_skipped_as_in_fastai(photos, store, where):
    def skipping(load, here):
        def step(file):
            if here == where and file.stem in ("007", "010"):
                raise SkipItemException
            return load(file)

        return step

    fields = [[skipping(PILImage.create, "image")], [skipping(lambda file: int(file.stem), "label")]]
    stock = Datasets(sorted_files(photos), fields).dataloaders(
        4, after_item=[Resize(32, "squish"), ToTensor], num_workers=0
    )
    dl = cached(stock.train, store)
    assert_same_batches([*dl, *dl], [*stock.train, *stock.train])


def test_transforms_that_change_after_the_call_are_followed(photos, store):
    stock = loaders(photos, Resize(32, "squish"))
    dls = cached(stock, store)
    stock.after_item.resize.size = fastuple(64, 64)
    assert_same_batches([*dls.valid], [*stock.valid])
    assert gap(item(dls.train, 0, 0)[0], item(stock.train, 0, 0)[0]) < 1
    for each in (stock, dls):
        each.valid.after_item = type(each.after_item)([brighten, *each.after_item.fs])
    assert_same_batches(dls.valid, stock.valid)


def test_jpeg_is_for_training_images_only(photos, tmp_path):
    stock = loaders(photos, Resize(64))
    raw, lossy = cached(stock, tmp_path / "raw"), cached(stock, tmp_path / "lossy", quality=95)
    assert 0 < gap(item(lossy.train, 0, 0)[0], item(raw.train, 0, 0)[0]) < 3 and lossy.train.has_threads
    assert len(lossy.train._route.found.data) < len(raw.train._route.found.data) / 3
    assert_same_batches(lossy.valid, stock.valid)
    assert "JPEG at quality 95" in str(ItemStore(tmp_path / "lossy").facts())


def test_a_crop_of_a_very_large_image(tmp_path, store):
    stock = loaders(write_photos(tmp_path / "photos", 3, [(1500, 1000)]), RandomCrop(16), bs=1)
    dls = cached(stock, store)
    assert torch.equal(item(dls.train, 1, 0)[0], item(stock.train, 1, 0)[0])


def test_what_cannot_be_done_is_refused(photos, store):
    stock = loaders(photos)
    with pytest.raises(TypeError, match="not fastai's TfmdDL"):
        cache_items(torch.utils.data.DataLoader([1]))
    with pytest.raises(TypeError, match="its own `create_item`"):
        cache_items(stock.train.new(create_item=lambda position: stock.train_ds[0]))
    for options in ({"size": (3, 4)}, {"quality": 0}, {"on_error": "skip"}, {"path": "s3://bucket/x"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}=|URL"):
            cache_items(stock, **options)
    masks = TransformBlock(type_tfms=lambda file: np.array(Image.open(file).resize((80, 80))))
    with pytest.raises(ValueError, match="size= cannot shrink"):
        cached(loaders(photos, [brighten, Resize(8)], (ImageBlock, masks), get_y=None), store, size=16)
